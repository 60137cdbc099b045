"""The GGUF file format: headers, planes, splits, importance matrices and our own keys."""
