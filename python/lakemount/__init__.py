"""Databricks' `dbutils.fs` and `dbutils.secrets` for any Linux machine: `from lakemount import dbutils`."""

from typing import TYPE_CHECKING

from lakemount import dbutils
from lakemount._helper import ExecutionError, call

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    spark: SparkSession
    """A session with `spark_conf()`, which starts when it is first imported."""

__all__ = ["ExecutionError", "dbutils", "spark_conf"]


def spark_conf() -> dict[str, str]:
    """The settings under which Spark takes `dbfs:/mnt/...`, `/mnt/...` and `/Volumes/...`."""
    return dict(call("spark-conf"))


def __getattr__(name: str) -> SparkSession:
    if name != "spark":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pyspark.sql import SparkSession

    return SparkSession.builder.config(map=spark_conf()).getOrCreate()
