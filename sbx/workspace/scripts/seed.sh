# Makes a repository from the archive on stdin.
root=$1 format=$2 branch=$3 staged=$4 files=$5 parent=$6

wait_for_earlier_seed
mkdir -p -- "$root"
cd -- "$root"
git init -q --template= --object-format="$format" --initial-branch="$branch"
mkdir -p .git/hooks
tar -xm -C .git
cat .git/sbx-settings >>.git/config
rm .git/sbx-settings
git -c checkout.workers=0 read-tree --reset -u "$files"
git read-tree --reset "$staged"
echo "$staged" >.git/sbx-staged
# A repository that was only `git add`ed has no entry in .gitmodules, and needs none.
[[ -z $parent ]] || git -C "$parent" --literal-pathspecs submodule -q init -- "$root" 2>/dev/null || true
