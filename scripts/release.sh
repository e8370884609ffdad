#!/usr/bin/env bash
# Writes the release archive and its checksum to target/dist, and prints the archive's path.
# Usage: scripts/release.sh [BINARY]. Without BINARY, it builds one.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
binary=${1:-$target/release/plimsoll}
if [ $# -eq 0 ]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml"
fi
if [ $# -gt 1 ] || [ ! -f "$binary" ] || [ ! -x "$binary" ]; then
    echo "error: give the path of one plimsoll binary, or nothing to build one" >&2
    exit 2
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
install -m 755 "$binary" "$stage/plimsoll"
version=$("$stage/plimsoll" --version)
name=plimsoll-${version##* }-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
folder=$stage/$name

mkdir -p "$folder/completions" "$target/dist"
mv "$stage/plimsoll" "$folder"
find "$root" -maxdepth 1 \( -name LICENSE -o -name README.md \) -exec cp {} "$folder" \;
cp -R "$root/docs" "$root/packaging/plimsoll.service" "$folder"
mkdir "$folder/packaging"
cp "$root"/packaging/{nginx.conf,kubernetes.yaml,grafana.json} "$folder/packaging"
# gpu_check.py finds the binary and the tiny checkpoints where they are in a checkout.
tar -C "$root" --exclude __pycache__ -cf - scripts/gpu_check.py scripts/gpu_stages tests/{fixtures,quantised,adapters,pooling,towers} |
    tar -C "$folder" -xf -
"$folder/plimsoll" completions bash >"$folder/completions/plimsoll.bash"
"$folder/plimsoll" completions fish >"$folder/completions/plimsoll.fish"
"$folder/plimsoll" completions zsh >"$folder/completions/_plimsoll"

cd "$target/dist"
tar -czf "$name.tar.gz" -C "$stage" "$name"
if command -v sha256sum >/dev/null; then checksum=(sha256sum); else checksum=(shasum -a 256); fi
"${checksum[@]}" "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
