"""Importing Marian models, and exporting to Marian, CTranslate2 and ONNX."""
