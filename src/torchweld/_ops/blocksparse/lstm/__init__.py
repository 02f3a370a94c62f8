"""The LSTM cell, and layers of it with dense or block-sparse weights."""
