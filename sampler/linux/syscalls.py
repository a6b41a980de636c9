"""What a thread waits for, from the line in its /proc `syscall` file."""

import os
from typing import NamedTuple

from stackreel.sampler.records import Activity, State

RUNNING = b"running\n"

# The calls that can block, by their numbers on x86-64 and on arm64 (-1 where it lacks one).
_NUMBERS = {
    "read": (0, 63), "write": (1, 64), "open": (2, -1), "close": (3, 57), "stat": (4, -1), "fstat": (5, 80),
    "lstat": (6, -1), "poll": (7, -1), "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215),
    "brk": (12, 214), "ioctl": (16, 29), "pread": (17, 67), "pwrite": (18, 68), "readv": (19, 65),
    "writev": (20, 66), "select": (23, -1), "msync": (26, 227), "madvise": (28, 233), "pause": (34, -1),
    "nanosleep": (35, 101), "sendfile": (40, 71), "connect": (42, 203), "accept": (43, 202),
    "sendto": (44, 206), "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212),
    "clone": (56, 220), "vfork": (58, -1), "execve": (59, 221), "wait4": (61, 260), "semop": (65, 193),
    "msgsnd": (69, 189), "msgrcv": (70, 188), "fcntl": (72, 25), "flock": (73, 32), "fsync": (74, 82),
    "fdatasync": (75, 83), "ftruncate": (77, 46), "rename": (82, -1), "mkdir": (83, -1), "unlink": (87, -1),
    "sigtimedwait": (128, 137), "sigsuspend": (130, 133), "sync": (162, 81), "futex": (202, 98),
    "io_getevents": (208, 4), "getdents": (217, 61), "restart_syscall": (219, 128), "semtimedop": (220, 192),
    "clock_nanosleep": (230, 115), "epoll_wait": (232, -1), "mq_timedsend": (242, 182),
    "mq_timedreceive": (243, 183), "waitid": (247, 95), "openat": (257, 56), "fstatat": (262, 79),
    "unlinkat": (263, 35), "renameat": (264, 38), "pselect": (270, 72), "ppoll": (271, 73),
    "splice": (275, 76),
    "epoll_pwait": (281, 22), "fallocate": (285, 47), "accept4": (288, 242), "recvmmsg": (299, 243),
    "sendmmsg": (307, 269), "getrandom": (318, 278), "copy_file_range": (326, 285), "statx": (332, 291),
    "io_uring_enter": (426, 426), "clone3": (435, 435), "epoll_pwait2": (441, 441),
}  # fmt: skip
_NAMES = {numbers[os.uname().machine == "aarch64"]: name for name, numbers in _NUMBERS.items()}
_NAMES[-1] = ""  # blocked outside any call, as on a page fault

# A call that a stop interrupted resumes as restart_syscall, which only timed waits do.
_SLEEPS = {"nanosleep", "clock_nanosleep", "pause", "sigsuspend", "sigtimedwait", "restart_syscall"}
_COUNT_ARGUMENT = {"select": 1, "pselect": 1, "poll": 2, "ppoll": 2}  # with no descriptors they only sleep


class Wait(NamedTuple):
    state: State
    futex: int = 0


def parse_wait(line: bytes) -> Wait:
    """The line holds the call's number and six arguments, then the stack pointer and program counter."""
    fields = line.split()
    number = int(fields[0])
    call = _NAMES.get(number, f"syscall {number}")
    if call == "futex":
        return Wait(State(Activity.LOCK, call, timed=fields[4] != b"0x0"), int(fields[1], 16))
    if call in _SLEEPS or (call in _COUNT_ARGUMENT and fields[_COUNT_ARGUMENT[call]] == b"0x0"):
        return Wait(State(Activity.SLEEP, call))
    return Wait(State(Activity.IO, call))
