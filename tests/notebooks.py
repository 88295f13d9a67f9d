"""What the tests of notebooks, Spark and the installs share."""

import re
import subprocess
import sys
from functools import cache

from harness.support import REPOSITORY, TOOLS, install

SPARK = TOOLS / "spark"
JARS = TOOLS / "spark-jars"


@cache
def spark_python():
    """The Python of an environment that has PySpark, Jupyter and maturin."""
    install("""
        need_environment spark tests/suites/spark-requirements.txt
        need_jars spark-jars tests/suites/spark.pom.xml -DincludeGroupIds=io.delta,io.unitycatalog,org.apache.spark
    """)
    return SPARK / "bin/python"


def spark_settings(host, **more):
    """Has the host's Spark stay small, quiet and on loopback, with Delta and Avro."""
    settings = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.databricks.delta.snapshotPartitions": "2",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.driver.extraClassPath": f"{JARS}/*",
        "spark.executor.extraClassPath": f"{JARS}/*",
    } | more
    (host.folder / "spark-defaults.conf").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    host.env |= {
        "SPARK_CONF_DIR": str(host.folder),
        "SPARK_LOCAL_DIRS": str(host.folder / "user"),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "PYSPARK_PYTHON": str(spark_python()),
        # The JVMs are short-lived.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    return host


def start(host, *command, **options):
    """Starts a program on a host, which ends it at the latest when the test does."""
    enter = [*host.namespace.enter, "env", "--chdir=/tmp"] if host.namespace else []
    env = host.env | {"PYTHONPATH": str(REPOSITORY / "python"), "PYTHONDONTWRITEBYTECODE": "1"}
    with (host.folder / "programs.out").open("a") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "stdin": subprocess.PIPE} | options
        return subprocess.Popen([*enter, *command], env=env, cwd=host.folder / "user", text=True, **options)


def finish(host, process):
    """What it printed. It must succeed."""
    printed = process.communicate()[0]
    without_stacks = re.sub(r"(?m)^\t+at .*\n", "", (host.folder / "programs.out").read_text())
    assert process.returncode == 0, printed + without_stacks[-6000:]
    return printed


def python(host, code, interpreter=sys.executable):
    return finish(host, start(host, interpreter, "-c", code))
