"""The transducer's joint and loss."""
