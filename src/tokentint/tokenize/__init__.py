"""Text to ids: loading any tokenizer, and encoding pieces so that each token keeps its origin."""

from tokentint.tokenize.encoding.encoder import Encoded, Encoder
from tokentint.tokenize.loading.load import load_tokenizer
from tokentint.tokenize.tokenizer import Tokenizer

__all__ = ["Encoded", "Encoder", "Tokenizer", "load_tokenizer"]
