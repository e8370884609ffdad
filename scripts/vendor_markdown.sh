#!/usr/bin/env bash
# Copies a release of markdown-it into the page's sources, with the licences of all that its bundle holds. It needs npm.
# Usage: scripts/vendor_markdown.sh VERSION
set -euo pipefail

vendor=$(cd "$(dirname "$0")/.." && pwd)/crates/serve/http/page/vendor
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
npm install --silent --ignore-scripts --prefix "$stage" "markdown-it@${1:?give a version, such as 15.2.2}"
cd "$stage/node_modules"

cp markdown-it/dist/browser/markdown-it.esm.min.mjs "$vendor/markdown-it.js"
{
    echo "markdown-it.js is markdown-it $1's own build for browsers, unchanged."
    echo "To update it and this file, run scripts/vendor_markdown.sh VERSION."
    for package in markdown-it entities linkify-it mdurl punycode.js uc.micro; do
        printf '\n== %s\n\n' "$package"
        cat "$package"/LICENSE*
    done
} >"$vendor/LICENSES.txt"
