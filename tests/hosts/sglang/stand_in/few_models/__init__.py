"""The models that the tests use, so that SGLang need not import all of its own."""
