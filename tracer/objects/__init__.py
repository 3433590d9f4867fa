"""The one way to classify, read and name a Python object, without running any code of its class."""
