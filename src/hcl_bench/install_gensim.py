"""`python -m hcl_bench.install_gensim`: build and install gensim, which text data sets need.

gensim has no wheel for Python 3.14 or later, and the C files in its source archive are too old to
compile there. Without them, its build generates new ones with Cython. It needs a C and a C++
compiler.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

GENSIM_VERSION = "4.4.0"


def run_pip(*arguments: str | Path) -> None:
    """Run pip for this interpreter, and exit with a one-line error if it fails."""
    if exit_code := subprocess.run([sys.executable, "-m", "pip", *arguments]).returncode:
        sys.exit(
            f"Error: gensim {GENSIM_VERSION} was not installed: pip {arguments[0]} exited with "
            f"code {exit_code}. The build needs a package index, and a C and a C++ compiler."
        )


def main() -> None:
    with TemporaryDirectory() as directory:
        requirement = f"gensim=={GENSIM_VERSION}"
        run_pip("download", requirement, "--no-deps", "--no-binary=gensim", "--dest", directory)
        source = Path(directory, f"gensim-{GENSIM_VERSION}")
        shutil.unpack_archive(f"{source}.tar.gz", directory, filter="data")
        for generated_file in [*source.rglob("*.c"), *source.rglob("*.cpp")]:
            generated_file.unlink()
        # The archive lacks this file. gensim imports both names, but Word2Vec uses neither.
        (source / "gensim/similarities/fastss.pyx").write_text("FastSS = editdist = None\n")
        run_pip("install", source)


if __name__ == "__main__":
    main()
