"""scalerfm on Dask. An estimator takes any cluster as ``client=``, and these start local ones."""

from scalerfm_dask._cluster import gpu_client, local_client

__all__ = ["gpu_client", "local_client"]
