"""The transducer (RNN-T) loss."""
