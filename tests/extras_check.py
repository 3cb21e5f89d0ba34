"""Exercises one optional extra: python -m tests.extras_check EXTRA DIRECTORY [DISTRIBUTION ...]

If distributions are named, every other installed one is hidden from imports.
"""

import asyncio
import importlib
import os
import pkgutil
import socket
import sys
import sysconfig
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

MODULES_THAT_NEED_AN_EXTRA = ("poiformer.spark", "poiformer.serialization.registry.", "poiformer.io.osm_")


def hide_other_distributions(names):
    site_packages = sysconfig.get_path("purelib") + os.sep
    records = (line for name in names for line in metadata.distribution(name).read_text("RECORD").splitlines())
    visible_files = {site_packages + line.partition(",")[0] for line in records}

    class RestrictedFinder(PathFinder):
        @classmethod
        def find_spec(cls, *arguments):
            spec = super().find_spec(*arguments)
            is_installed = spec and spec.origin and spec.origin.startswith(site_packages)
            return None if is_installed and spec.origin not in visible_files else spec

    sys.meta_path[sys.meta_path.index(PathFinder)] = RestrictedFinder
    assert importlib.util.find_spec("pytest") is None


def check_none(directory):
    """Import every module that must work without any extra."""
    import poiformer

    for module in pkgutil.walk_packages(poiformer.__path__, "poiformer."):
        if not module.name.startswith(("poiformer.__main__", *MODULES_THAT_NEED_AN_EXTRA)):
            importlib.import_module(module.name)


def check_delta(directory):
    import deltalake
    import pyarrow as pa

    from poiformer.io.pois import read_pois
    from poiformer.io.sources import ReadOptions

    deltalake.write_deltalake(directory, pa.table({"poi_id": ["a"], "lat": [40.0], "lon": [-75.0]}))
    assert read_pois(directory, ReadOptions())["poi_id"].to_list() == ["a"]


def check_geopackage(directory):
    import numpy as np
    import pyogrio.raw
    import shapely

    from poiformer.io.pois import read_pois
    from poiformer.io.sources import ReadOptions

    path = directory / "pois.gpkg"
    geometries = shapely.to_wkb([shapely.Point(-75, 40)])
    pyogrio.raw.write(path, geometries, [np.array(["a"], object)], ["poi_id"], geometry_type="Point", crs="EPSG:4326")
    assert read_pois(path, ReadOptions())["poi_id"].to_list() == ["a"]


def check_msk(directory):
    from poiformer.kafka.config import ConnectionConfig

    os.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_EC2_METADATA_DISABLED="true")
    config_file = directory / "msk.properties"
    config_file.write_text("security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM\naws.region=eu-west-1")
    connection = ConnectionConfig.from_options("127.0.0.1:9098", config_file)
    assert asyncio.run(connection.token_provider.token())  # signed locally, without any connection


def check_osm(directory):
    from poiformer.io.pois import read_pois
    from poiformer.io.sources import ReadOptions

    osm_file = directory / "town.osm"
    osm_file.write_text('<osm version="0.6"><node id="1" lat="40" lon="-75"><tag k="shop" v="tea"/></node></osm>')
    assert read_pois(osm_file, ReadOptions())["poi_id"].to_list() == ["node/1"]


def check_registry(directory):
    from poiformer.kafka.config import ConnectionConfig
    from poiformer.serialization.registry.protobuf import ROOT_FILE_NAME, ProtobufDecoder
    from poiformer.serialization.serde import Serde

    # This builds the HTTP client and the Avro classes, and sends a request. A refused connection is not an error.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        serde = asyncio.run(Serde.from_config(ConnectionConfig.from_options(address, None, f"http://{address}")))
    assert serde.deserializer
    decode = ProtobufDecoder({ROOT_FILE_NAME: 'syntax = "proto3"; message Stay { string user_id = 1; }'})
    assert decode(b"\0\0\0\0\1\0\x0a\x01u") == {"user_id": "u"}


def check_spark(directory):
    from pyspark.sql.pandas import utils

    from poiformer.spark import attribute

    utils.require_minimum_pyarrow_version()  # the checks that mapInArrow runs on the driver
    utils.require_minimum_pandas_version()
    assert callable(attribute)


if __name__ == "__main__":
    extra, directory, *distributions = sys.argv[1:]
    if distributions:
        hide_other_distributions(distributions)
    globals()[f"check_{extra}"](Path(directory))
