"""Tuning of glibc's allocator, observed in a subprocess because it affects the whole process."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, psutil
from cil.runtime.common.allocator import retain_free_memory

def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

initial_rss = psutil.Process().memory_info().rss
with retain_free_memory():
    first_faults = count_page_faults()
    second_faults = count_page_faults()
rss_growth = psutil.Process().memory_info().rss - initial_rss
print(first_faults, second_faults, rss_growth, min(count_page_faults(), count_page_faults()))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
def test_freed_memory_is_reused_in_the_block_and_released_after_it():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT])
    first_faults, second_faults, rss_growth, later_faults = map(int, output.split())
    assert second_faults < first_faults / 8
    assert rss_growth < 2**24
    assert later_faults > 4 * second_faults
