"""How requests and responses are written: JSON, Arrow, and the Open Inference Protocol."""
