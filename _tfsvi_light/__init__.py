"""What must run without TensorFlow, which `import tfsvi` needs to register its Keras classes."""

__version__ = "0.3.0"
