"""The format in which weights reach a sampler, and the plugin that receives it inside vLLM.

vLLM imports this directory in its own environment. So its modules import only each other, by relative name, and
PyTorch, NumPy and vLLM, and they use no syntax that Python 3.10 lacks.
"""
