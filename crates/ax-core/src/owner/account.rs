//! Looks a `NAME|UID[:GROUP|GID]` up in a sandbox's `/etc/passwd` and `/etc/group`, by Docker's rules.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{ID_COUNT, Ids};

/// How much of `/etc/passwd` or `/etc/group` is read.
pub const MAX_ACCOUNTS_BYTES: usize = 4 << 20;
/// The ids of the account that ax adds to a sandbox without an image.
const FIRST_USER: u32 = 1000;

/// A user of a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Empty for a uid that has no entry.
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Account {
    pub fn root() -> Self {
        Self { name: "root".into(), uid: 0, gid: 0, home: "/root".into() }
    }

    /// The user of a sandbox that has only one.
    pub fn agent() -> Self {
        Self { name: "agent".into(), uid: FIRST_USER, gid: FIRST_USER, home: crate::spec::HOME.into() }
    }

    /// Replaces a leading `~` with the home folder.
    pub fn expand_home(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| path.into(), |rest| Path::new(&self.home).join(rest))
    }

    pub fn ids(&self) -> Ids {
        (self.uid, self.gid)
    }
}

/// Fails with the reason unless `user` has the form `NAME|UID[:GROUP|GID]`.
pub fn check_user(user: &str) -> Result<(), String> {
    let is_name = |part: &str| {
        let is_plain = part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-$@".contains(&byte));
        is_plain && (1..=64).contains(&part.len()) && !part.starts_with(['-', '.'])
    };
    if !user.splitn(2, ':').all(is_name) {
        return Err(format!("{user:?} is not a user; give NAME or UID, with :GROUP or :GID if you like"));
    }
    let is_number = |part: &&str| part.bytes().all(|byte| byte.is_ascii_digit());
    match user.split(':').filter(is_number).find(|id| !id.parse().is_ok_and(|id: u32| id < ID_COUNT)) {
        Some(id) => Err(format!("a sandbox has the ids 0 to {}, and {id} is not among them", ID_COUNT - 1)),
        None => Ok(()),
    }
}

/// The texts of a sandbox's `/etc/passwd` and `/etc/group`. A file that is missing is empty.
#[derive(Debug, Clone, Default)]
pub struct Accounts {
    pub passwd: String,
    pub group: String,
}

impl Accounts {
    /// Root and any uid need no entry.
    pub fn find(&self, user: &str) -> Result<Account, String> {
        check_user(user)?;
        let (name, group) = user.split_once(':').map_or((user, None), |(name, group)| (name, Some(group)));
        let uid = name.parse().ok();
        let mut account = match self.users().find(|one| uid.map_or(one.name == name, |uid| one.uid == uid)) {
            Some(account) => account,
            None if name == "root" || uid == Some(0) => Account { home: "/".into(), ..Account::root() },
            None => {
                let why =
                    || format!("the sandbox's /etc/passwd has no user {name:?}; add it with useradd, or give a uid");
                Account { name: String::new(), uid: uid.ok_or_else(why)?, gid: 0, home: "/".into() }
            }
        };
        if let Some(group) = group {
            let named = || self.groups().find(|(name, ..)| *name == group).map(|(_, gid, _)| gid);
            let gid = group.parse().ok().or_else(named).or((group == "root").then_some(0));
            account.gid = gid.ok_or_else(|| format!("the sandbox's /etc/group has no group {group:?}; give a gid"))?;
        }
        check_user(&format!("{}:{}", account.uid, account.gid)).map(|()| account)
    }

    /// Like [`find`](Self::find), but for a user who has no entry, this returns the account to add.
    pub fn find_or_invent(&self, user: &str) -> Result<Account, String> {
        check_user(user)?;
        let (name, group) = user.split_once(':').map_or((user, None), |(name, group)| (name, Some(group)));
        if self.find(name).is_ok_and(|account| !account.name.is_empty()) {
            let with_root = format!("{}\nroot:x:0:0::/root", self.passwd);
            return Self { passwd: with_root, group: self.group.clone() }.find(user);
        }
        let free = || (FIRST_USER..).find(|uid| self.users().all(|one| one.uid != *uid)).unwrap_or(FIRST_USER);
        let (name, uid) = name.parse().map_or_else(|_| (name.to_owned(), free()), |uid| (format!("user{uid}"), uid));
        let gid = match group.filter(|group| *group != name) {
            Some(group) => self.find(&format!("0:{group}"))?.gid,
            None => uid,
        };
        Ok(Account { home: format!("/home/{name}"), name, uid, gid })
    }

    /// The account's own group, and those that list it as a member.
    pub fn groups_of(&self, account: &Account) -> Vec<u32> {
        let lists = |members: &str| !account.name.is_empty() && members.split(',').any(|one| one == account.name);
        let listed = self.groups().filter(|(_, gid, members)| lists(members) && *gid < ID_COUNT && *gid != account.gid);
        [account.gid].into_iter().chain(listed.map(|(_, gid, _)| gid)).collect()
    }

    pub fn user_name(&self, uid: u32) -> Option<String> {
        self.users().find(|one| one.uid == uid).map(|one| one.name)
    }

    pub fn group_name(&self, gid: u32) -> Option<String> {
        self.groups().find(|(_, id, _)| *id == gid).map(|(name, ..)| name.into())
    }

    fn users(&self) -> impl Iterator<Item = Account> {
        self.passwd.lines().filter_map(|line| {
            let fields: Vec<_> = line.trim().split(':').collect();
            let home = fields.get(5).copied().filter(|home| home.starts_with('/')).unwrap_or("/");
            let (uid, gid) = (fields.get(2)?.parse().ok()?, fields.get(3)?.parse().ok()?);
            Some(Account { name: fields[0].into(), uid, gid, home: home.into() })
        })
    }

    /// Each group's name, id and members.
    fn groups(&self) -> impl Iterator<Item = (&str, u32, &str)> {
        self.group.lines().filter_map(|line| {
            let mut fields = line.trim().split(':');
            Some((fields.next()?, fields.nth(1)?.parse().ok()?, fields.next().unwrap_or_default()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "# a comment\r\nnode:x:1000:1001::/home/node:/bin/sh\r\n\nbig:x:70000:1::/:/bin/sh".into(),
            group: "node:x:1001:node\nstaff:x:50:other,node\r\nempty:x:51:\n".into(),
        }
    }

    #[test]
    fn users_are_found_as_docker_finds_them() {
        let found =
            |user| accounts().find(user).map(|one| format!("{} {} {} {}", one.name, one.uid, one.gid, one.home));
        for (user, expected) in [
            ("node", "node 1000 1001 /home/node"),
            ("1000", "node 1000 1001 /home/node"),
            ("node:staff", "node 1000 50 /home/node"),
            ("7", " 7 0 /"),
            ("7:8", " 7 8 /"),
            ("root", "root 0 0 /"),
        ] {
            assert_eq!(found(user).as_deref(), Ok(expected));
        }
        for (user, cause) in [
            ("nope", "no user"),
            ("node:nope", "no group"),
            ("big", "0 to 65535"),
            ("99999999999", "0 to 65535"),
            ("a:b:c", "not a user"),
            ("a\nb", "not a user"),
            ("..", "not a user"),
            ("", "not a user"),
        ] {
            assert!(found(user).unwrap_err().contains(cause), "{user}");
        }
        let groups = |user| accounts().groups_of(&accounts().find(user).unwrap());
        assert_eq!((groups("node"), groups("7")), (vec![1001, 50], vec![0]));
    }

    #[test]
    fn an_invented_account_takes_a_free_uid() {
        let invented = accounts().find_or_invent("user").unwrap();
        assert_eq!((invented.ids(), invented.home.as_str()), ((1001, 1001), "/home/user"));
        assert_eq!(accounts().find_or_invent("5:6").unwrap().ids(), (5, 6));
        assert_eq!(accounts().find_or_invent("0"), Ok(Account::root()));
        assert_eq!(accounts().find_or_invent("node"), accounts().find("node"));
    }
}
