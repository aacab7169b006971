"""Paths and URLs: safe writes, retries, and keeping their secrets."""

from scalerfm._io.atomic import check_parent, flush, naming_lack_of_room, remove, staged
from scalerfm._io.permissions import copy_permissions, copy_permissions_of_files
from scalerfm._io.places import Url, head, located
from scalerfm._io.url_blobs import AtUrl, UrlFolder
from scalerfm._io.urls import (
    StorageOptions,
    is_missing,
    is_url,
    is_web,
    open_url,
    options_for,
    retrying,
    without_secrets,
)

__all__ = [
    "AtUrl",
    "StorageOptions",
    "Url",
    "UrlFolder",
    "check_parent",
    "copy_permissions",
    "copy_permissions_of_files",
    "flush",
    "head",
    "is_missing",
    "is_url",
    "is_web",
    "located",
    "naming_lack_of_room",
    "open_url",
    "options_for",
    "remove",
    "retrying",
    "staged",
    "without_secrets",
]
