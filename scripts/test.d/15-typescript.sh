# TypeScript types are generated from the spec, and checked by the compiler.

have node && have npm || system_install "nodejs npm" "nodejs npm" "nodejs npm"

prefix=$dev_cache/typescript
project=$root/tests/typescript
cmp -s "$project/package-lock.json" "$prefix/installed.json" && return

say "installing Node packages into $prefix"
mkdir -p "$prefix"
cp "$project/package.json" "$project/package-lock.json" "$prefix"
(cd "$prefix" && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error)
cp "$project/package-lock.json" "$prefix/installed.json"
