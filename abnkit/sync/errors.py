class ExchangeError(RuntimeError):
    """An all-reduce failed. The caller puts the layer's name in front of the message."""
