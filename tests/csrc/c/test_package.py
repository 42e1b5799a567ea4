"""The installed C library, as a host's build finds it."""

import re
import shutil
import tomllib

import pytest
import safetensors.numpy

from tests.support import c_library
from tests.support.denoisers import SPEC, write_bare_engine
from tests.support.models import random_context
from tests.support.paths import ROOT

pytestmark = c_library.needs_library
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

# Each host's compiler, file and source.
HOSTS = {
    "C": ("cc", "host.c", c_library.SOURCE.read_text()),
    "CXX": (
        "c++",
        "host.cpp",
        """
        #include <diffusion_rollout.h>
        #include <iostream>
        int main(int, char** arguments) {
          dro_engine* engine;
          std::cout << dro_engine_open(arguments[1], DRO_CPU, 1, &engine);
        }
        """,
    ),
    "Fortran": (
        "gfortran",
        "host.f90",
        """
        use iso_c_binding
        interface
          subroutine dro_engine_close(engine) bind(c)
            import c_ptr
            type(c_ptr), value :: engine
          end subroutine
        end interface
        call dro_engine_close(c_null_ptr)
        end
        """,
    ),
}


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A copy of the installation, which must not refer to the original."""
    prefix = shutil.copytree(
        c_library.installed(), tmp_path_factory.mktemp("moved") / "prefix", True
    )
    for file in (*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")):
        assert f"{c_library.installed()}/" not in file.read_text()
    return prefix


def links_shared_library(program):
    return "[libdiffusion_rollout.so" in c_library.output_of("readelf", "-d", program)


def test_exactly_the_headers_functions_are_exported():
    library = c_library.library_folder(c_library.installed()) / "libdiffusion_rollout.so"
    exported = c_library.output_of(
        "nm", "-D", "--defined-only", "--format=posix", library
    ).splitlines()
    header = (c_library.installed() / "include/diffusion_rollout.h").read_text()
    declared = re.findall(r"^DRO_API [^(]*\b(dro_\w+)\(", header, re.MULTILINE)
    assert sorted(line.split()[0] for line in exported) == sorted(declared)
    assert "[libcuda" not in c_library.output_of("readelf", "-d", library)


@pytest.mark.parametrize("link", [c_library.shared_host, c_library.static_host])
def test_pkg_config(moved, small, small_onnx, tmp_path, link):
    host = link(moved, tmp_path)
    assert links_shared_library(host) == (link is c_library.shared_host)
    assert (
        c_library.output_of(host).split()
        == c_library.pkg_config(moved, "--modversion")
        == [VERSION]
    )
    assert c_library.forecast(host, small_onnx, random_context(small.spec), 2).frames.all()


@pytest.mark.parametrize("language", HOSTS)
def test_a_cmake_project_in_one_language(moved, small_onnx, tmp_path, language):
    compiler, name, source = HOSTS[language]
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (tmp_path / name).write_text(source)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(Host LANGUAGES {language})
        find_package(DiffusionRollout {VERSION} EXACT REQUIRED)
        file(COPY ${{DiffusionRollout_FORTRAN_SOURCE}} DESTINATION .)
        add_executable(shared {name})
        add_executable(static {name})
        target_link_libraries(shared DiffusionRollout::diffusion_rollout)
        target_link_libraries(static DiffusionRollout::diffusion_rollout_static)
    """)
    build = tmp_path / "build"
    c_library.output_of("cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={moved}")
    c_library.output_of("cmake", "--build", build)
    assert (build / "diffusion_rollout.f90").exists()
    expected = {"C": VERSION, "CXX": "0", "Fortran": ""}[language]
    for linkage in ("shared", "static"):
        assert links_shared_library(build / linkage) == (linkage == "shared")
        assert (
            c_library.output_of(build / linkage, small_onnx, LD_LIBRARY_PATH="").strip() == expected
        )


def test_a_build_with_no_back_end_says_how_to_get_each(tmp_path):
    build, prefix = tmp_path / "build", tmp_path / "prefix"
    options = ["-DDRO_CUDA=OFF", "-DDRO_ONNXRUNTIME=OFF", "-DCMAKE_BUILD_TYPE=None"]
    summary = c_library.output_of("cmake", "-S", ROOT, "-B", build, *options)
    assert re.findall(r"dit\.(\w+): +no", summary) == ["kernels", "onnx", "plan"]
    c_library.output_of("cmake", "--build", build)
    c_library.output_of("cmake", "--install", build, "--prefix", prefix)
    host = c_library.shared_host(prefix, tmp_path)

    assert "-DONNXRuntime_ROOT" in c_library.refusal(host, write_bare_engine(tmp_path / "dit.onnx"))
    plan = tmp_path / "dit.plan"
    plan.write_text(SPEC.to_json())
    assert "-DTensorRT_ROOT" in c_library.refusal(host, plan, device=0)
    kernels = tmp_path / "dit.kernels"
    kernels.write_bytes(safetensors.numpy.save({}, {"diffusion_rollout": SPEC.to_json()}))
    assert "nvcc" in c_library.refusal(host, kernels, device=0)
