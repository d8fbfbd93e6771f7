# One command a line. Each prints the same in a sandbox as on the host. ../origin.git is made by the first.
git clone -q --bare . ../origin.git
git remote add origin ../origin.git
git config pull.rebase true
git config --get pull.rebase
git fetch -q origin
git branch -u origin/main
git status -sb
git switch -c topic
mkdir -p src && seq 10 >src/list && git add src
git diff --cached --stat
git commit -m List
git push -q -u origin topic
git mv src/list src/numbers
git commit -q --amend -m Numbers
git push -q --force-with-lease
git branch -m topic feature/config
git branch -vv
echo 11 >>src/numbers && git stash
git stash list
git stash pop
git commit -qam Eleven
git tag -a v1 -m One
git describe
git switch -q main
echo main >note && git add note && git commit -qm Note
git rebase -q main feature/config
GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -q -i main
git rebase -q -x 'test -f note' main 2>/dev/null
git switch -q main && git merge -q --no-ff -m Merge feature/config
git revert --no-edit -m1 HEAD >/dev/null
git reset --hard HEAD^
git switch -qc clash HEAD^ && echo clash >note && git commit -qam Clash
git switch -q main && echo other >note && git commit -qam Other && ! git merge clash
git checkout -q --theirs note && git commit -qam Resolved
git cherry-pick --allow-empty --keep-redundant-commits clash >/dev/null
git worktree add -q ../second -b second
git -C ../second commit -q --allow-empty -m Second
git worktree remove ../second
git -c protocol.file.allow=always submodule -q add ./ vendor/self 2>&1 | wc -l
git commit -qm Submodule
git submodule -q deinit vendor/self
git -c protocol.file.allow=always submodule -q update --init
git submodule status | cut -c1-41
git lfs install --local >/dev/null && git lfs track '*.bin'
seq 1000 >data.bin && git add . && git commit -qm Data && git lfs ls-files
mkdir -p .git/hooks && printf '#!/bin/sh\necho hook ran; touch ../hook-ran\n' >.git/hooks/pre-commit && chmod +x .git/hooks/pre-commit
git commit -q --allow-empty -m Hooked
mkdir -p .husky/_ && cp .git/hooks/pre-commit .husky/_ && echo '*' >.husky/_/.gitignore && git config core.hooksPath .husky/_
git commit -q --allow-empty -m Husky
git notes add -m Seen && git notes show
git bisect start HEAD v1^^ >/dev/null && git bisect reset 2>/dev/null
touch junk && git clean -f
git blame -s note
git branch -D clash
git gc -q && git fsck --no-dangling --no-progress
git log --graph --format='%h %s'
