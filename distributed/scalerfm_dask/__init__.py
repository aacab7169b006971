"""The one package of the distribution that may import Dask. It exports nothing: fits run in one process.

The folder above must never hold an ``__init__.py``, which would hide Dask's own ``distributed``.
"""
