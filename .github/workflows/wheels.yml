# Publishes wheels as the files of a release. PyPI takes no version that names a torch.
name: Wheels

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      matrix:
        include:
          - {torch: "2.16", index: cpu, image: cpu}
          - {torch: "2.16", index: cu132, image: cuda13.2}
    # Torch's own image has the glibc 2.28 and the nvcc that its wheels are built with.
    container: pytorch/manylinux2_28-builder:${{ matrix.image }}
    env:
      PYTHON: /opt/python/cp311-cp311/bin/python
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          "$PYTHON" -m venv .venv
          .venv/bin/pip install 'torch==${{ matrix.torch }}.*' \
            --index-url https://download.pytorch.org/whl/${{ matrix.index }}
          make wheel
      - name: Run the first tutorials from the wheel
        run: |
          .venv/bin/pip install dist/*.whl
          .venv/bin/python tools/check_install.py
      - uses: actions/upload-artifact@v4
        with:
          name: torch${{ matrix.torch }}-${{ matrix.index }}
          path: dist/*.whl

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
