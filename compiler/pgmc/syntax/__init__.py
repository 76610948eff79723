"""The syntax of the .pgm language: from text to a lossless, typed abstract syntax tree."""
