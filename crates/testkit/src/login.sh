# Furnishes a test target, as root inside its namespace, from $user, $uid, $shell and $home.
cd /run/target
mkdir /run/sshd "$home" "$home/.ssh" "$home/.config" "$home/.config/fish"
cp key.pub "$home/.ssh/authorized_keys"

{ echo "$user:x:$uid:$uid::$home:$shell"; grep -v "^$user:" /etc/passwd; } >passwd
{ echo "$user:x:$uid:"; grep -v "^$user:" /etc/group; } >group
echo "$user:$password_hash:20000:0:99999:7:::" >shadow
echo "$shell" >shells
for file in passwd group shadow shells; do mount --bind $file /etc/$file; done
[ ! -d /etc/sudoers.d ] || mount -t tmpfs -o mode=755 tmpfs /etc/sudoers.d

# Every part of the login prints something: on both streams, not as text, and with no final newline.
echo "Authorised use only. x86 sparc Error: none" >banner
cat >"$home/.ssh/rc" <<'END'
printf 'Welcome!\n\033[1;31m\000\377\376 Linux mips'
echo 'rc: quota is nearly used up' >&2
END
for file in .bashrc .zshenv .cshrc .config/fish/config.fish; do
    echo "echo 'Loading modules...'; /bin/sh -c 'echo no such module >&2; printf 42%%'" >"$home/$file"
done
chown -R "$uid:$uid" "$home"
