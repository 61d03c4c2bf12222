"""What a feature is: reading, counting, fitting and encoding, as pure functions on Arrow."""
