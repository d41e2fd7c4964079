import socket
from contextlib import ExitStack

import pyarrow as pa
import pytest

from lake.front import serving
from lake.server import Server
from lake.writer import Table, column
from rig import copies
from rig.home import LOOPBACK


@pytest.fixture(scope="module")
def lake(module_db):
    copies.write_iceberg(module_db.catalog, (module_db.name, "t"), pa.table({"id": range(12)}), 3)
    module_db.catalog.create_table((module_db.name, "u"), pa.schema({"id": pa.int64()}))
    return module_db


@pytest.fixture
def front():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(serving(*arguments))


@pytest.fixture
def server(lake, tmp_name):
    return Server(lake, tmp_name)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        yield f"http://{LOOPBACK}:{reserved.getsockname()[1]}"


@pytest.fixture
def local_table(lake, tmp_name):
    table = Table(f"{lake.directory}/{tmp_name}", [column(1, "id", "long")])
    table.commit(table.data(pa.table({"id": range(12)})))
    return table
