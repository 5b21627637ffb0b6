"""The native piece behind `shm=True`. If it does not compile, the package installs without it."""

from setuptools import Extension, setup

region = Extension(
    "blockgemm._region",
    sources=["native/region_module.cc", "native/client/cpp/region_channel.cc"],
    include_dirs=["native"],
    extra_compile_args=["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[region], options={"bdist_wheel": {"py_limited_api": "cp311"}})
