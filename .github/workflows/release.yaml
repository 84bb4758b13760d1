# Builds the wheel, the chart and the image of a tag such as v0.2.0, and attaches them to a draft release.
# CONTRIBUTING.md has the steps.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - name: Check that the tag, the package and the chart have one version
        run: |
          package=$(python -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          chart=$(helm show chart deploy/helm/prefixroute | sed -nE 's/^(appV|v)ersion: //p' | sort -u)
          if [ "$GITHUB_REF_NAME" != "v$package" ] || [ "$chart" != "$package" ]; then
            echo "The tag is $GITHUB_REF_NAME, pyproject.toml has $package, and Chart.yaml has $chart. Make them agree."
            exit 1
          fi
      - name: Build the wheel
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Package the chart
        run: helm package deploy/helm/prefixroute --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-packages
          path: dist
          if-no-files-found: error

  image:
    needs: packages
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Build the image for both architectures, and start each
        run: |
          version=${GITHUB_REF_NAME#v}
          mkdir dist
          docker buildx build --target router --platform linux/amd64,linux/arm64 --tag "prefixroute:$version" \
            --output "type=oci,dest=dist/prefixroute-image-$version.tar" .
          for platform in linux/amd64 linux/arm64; do
            docker buildx build --target router --platform "$platform" --tag prefixroute:check --load .
            docker run --rm --platform "$platform" --entrypoint python prefixroute:check -c 'import extproc.service'
          done
      - uses: actions/upload-artifact@v4
        with:
          name: dist-image
          path: dist
          if-no-files-found: error

  release:
    needs: [packages, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum prefixroute-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes prefixroute-* SHA256SUMS
