"""scalerfm on Dask. An estimator takes any cluster through ``client=``, and these helpers start local ones."""

from scalerfm_dask._cluster import gpu_client, local_client

__all__ = ["gpu_client", "local_client"]
