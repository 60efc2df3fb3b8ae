"""The emulator must store what it is given, or the cloud tests find damage that no bucket would do."""

import pytest

from tests.support.places import in_the_bucket


@pytest.mark.cloud
@pytest.mark.parametrize(
    "data", [b"", b"a\r", b"a\n", b"a\r\n", b"\r\n\r", bytes(range(256))], ids=lambda x: x[-3:].hex()
)
def test_an_upload_keeps_every_byte(data):
    file = in_the_bucket() / "file"
    file.write(data)
    assert file.read() == data
