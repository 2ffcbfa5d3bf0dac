# @TEST-DOC: The example suite passes under btest, and fails once its policy or its list is wrong.
# @TEST-EXEC: sh %INPUT >output 2>&1
# @TEST-EXEC: btest-diff output

cp -r "$PACKAGE/examples/site-tests" suite
cd suite
try() {
    echo "== $1"
    env -u TEST_BASE TMPDIR=. btest -d 2>&1 | grep -E 'FAILED|successful|tests? failed' | sed "s|$PWD/\(\./\)*||" | sort -u
}

try "as shipped"
sed -i 's/02:00-08:00/02:00-09:00/' policies.zeek
try "a longer window"
cp "$PACKAGE/examples/site-tests/policies.zeek" .
echo 203.0.113.5 >>partners.txt
try "another partner"
echo partner.example.org >partners.txt
try "a broken list"
