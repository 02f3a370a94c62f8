"""A transducer's joint, output layer and loss in one call."""
