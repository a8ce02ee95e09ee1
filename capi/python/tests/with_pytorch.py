"""The package against a real PyTorch. It needs no GPU. A process installs one allocator at most."""

import subprocess
import sys
import unittest


def python(*lines: str) -> subprocess.CompletedProcess[str]:
    program = "\n".join(("import fencepool_torch, torch", *lines))
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Install(unittest.TestCase):
    def test_pytorch_takes_the_allocator(self) -> None:
        ended = python("fencepool_torch.install()", "print(torch.cuda.get_allocator_backend())")
        self.assertEqual(ended.stdout.strip(), "pluggable", ended.stderr)

    def test_a_second_call_is_refused(self) -> None:
        ended = python("fencepool_torch.install()", "fencepool_torch.install()")
        self.assertIn("RuntimeError: fencepool: the allocator is configured already", ended.stderr)

    def test_a_budget_in_words_is_refused(self) -> None:
        ended = python("fencepool_torch.install('8GiB')")
        self.assertIn("ValueError: the budget is a number of bytes", ended.stderr)


if __name__ == "__main__":
    unittest.main()
