"""From a hub name, a folder, a file or an object to a `Tokenizer`.

`load` works out what it was given. `hub_models` turns a hub name into a folder, with the help of `hub_cache`
and `hub_request`. `model_folder` reads a folder as `AutoTokenizer` would, by the rules in `families` and
`mistral`. `presets` supplies what a rank file leaves out.
"""
