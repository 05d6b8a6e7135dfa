"""Waiting for processes that are not our children, and that a container may never reap."""

import time

import psutil


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes, seconds=30):
    deadline = time.monotonic() + seconds
    while living := list(filter(_lives, processes)):
        assert time.monotonic() < deadline, living
        time.sleep(0.02)
