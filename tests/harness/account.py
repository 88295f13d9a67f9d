"""A storage account and its containers, as Microsoft's SDK sees them: the writer outside every mount."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from azure.core.exceptions import ResourceNotFoundError
from azure.storage.blob import BlobClient, BlobProperties, BlobServiceClient, generate_container_sas
from azure.storage.filedatalake import FileSystemClient

KEY = "bm90LWEtcmVhbC1rZXktZm9yLXRoZS10ZXN0cy1vbmx5"
DIRECT = {"x-direct": "1"}
"""The test server neither delays, fails, counts nor logs a request with this header."""


@dataclass
class Account:
    name: str
    endpoint: str
    key: str = KEY
    hierarchical: bool = False
    authority: Path | None = None
    """The certificate to trust, for an endpoint that speaks TLS."""

    @property
    def sdk_options(self) -> dict[str, Any]:
        return {
            "credential": {"account_name": self.name, "account_key": self.key},
            "connection_verify": str(self.authority) if self.authority else True,
            "use_env_settings": False,
            "headers": dict(DIRECT),
            "retry_total": 0,
        }

    @cached_property
    def sdk(self) -> BlobServiceClient:
        return BlobServiceClient(self.endpoint, **self.sdk_options)

    def new_container(self, public_access: str | None = None) -> Container:
        container = Container(self, f"c{uuid.uuid4().hex[:12]}")
        container.sdk.create_container(public_access=public_access)
        return container


class Container:
    def __init__(self, account: Account, name: str) -> None:
        self.account, self.name = account, name
        self.sdk = account.sdk.get_container_client(name)
        self.endpoint = account.endpoint
        scheme, service = ("abfss", "dfs") if account.hierarchical else ("wasbs", "blob")
        self.host = f"{account.name}.{service}.core.windows.net"
        self.source = f"{scheme}://{name}@{self.host}/"
        self.key_setting = f"fs.azure.account.key.{self.host}"
        self.sas_setting = f"fs.azure.sas.{name}.{self.host}"

    @cached_property
    def dfs(self) -> FileSystemClient:
        return FileSystemClient(self.endpoint, self.name, **self.account.sdk_options)

    def sas(self, permission: str = "racwdltm", lasts: timedelta = timedelta(hours=2), **options: Any) -> str:
        account, expiry = self.account, datetime.now(UTC) + lasts
        return generate_container_sas(
            account.name, self.name, account.key, permission=permission, expiry=expiry, **options
        )

    def blob(self, name: str) -> BlobClient:
        return self.sdk.get_blob_client(name)

    def put(self, name: str, data: bytes, **options: Any) -> None:
        self.blob(name).upload_blob(data, overwrite=True, **options)

    def put_all(self, files: dict[str, bytes]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.put, files, files.values()))

    def get(self, name: str, offset: int | None = None, length: int | None = None) -> bytes | None:
        try:
            return self.blob(name).download_blob(offset, length, decompress=False).readall()
        except ResourceNotFoundError:
            return None

    def properties(self, name: str) -> BlobProperties:
        return self.blob(name).get_blob_properties()

    def delete(self, name: str) -> None:
        self.blob(name).delete_blob()

    def names(self, prefix: str = "") -> list[str]:
        """Every blob, folders and their markers too."""
        return sorted(self.sdk.list_blob_names(name_starts_with=prefix or None))

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Every blob but folders and their markers."""
        blobs = self.sdk.list_blobs(prefix or None, include=["metadata"])
        return {blob.name: blob.size for blob in blobs if "hdi_isfolder" not in (blob.metadata or {})}

    def files(self, prefix: str = "") -> dict[str, bytes | None]:
        """The content of every blob but folders and their markers."""
        names = list(self.sizes(prefix))
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(names, pool.map(self.get, names), strict=True))
