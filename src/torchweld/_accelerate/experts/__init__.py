"""Has Dynamo read transformers' experts as two marks with the model's own gate between them.

transformers declares its experts modules with a decorator, and looks up what to run in a registry, by the name in the
module's config. Neither its loop nor its grouped products can be matched reliably in a graph. So each such module gets
a view of its config, which names our entry only while a layer is being read. `patterns/experts.py` replaces the marks.
"""
