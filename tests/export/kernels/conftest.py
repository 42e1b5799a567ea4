import pytest

from export.kernels.running import interpret


@pytest.fixture(scope="package")
def interpreter():
    with interpret.Interpreter() as process:
        yield process


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Call a function whose first argument is the device."""
    if request.param == "cuda":
        return lambda function, *args: function("cuda", *args)
    process = request.getfixturevalue("interpreter")
    return lambda function, *args: process.call(function, "cpu", *args)
