"""From a hub name, a folder, a file or an object to a `Tokenizer`."""
