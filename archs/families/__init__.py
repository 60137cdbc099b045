"""A file a family. The registry finds every architecture that they declare."""
