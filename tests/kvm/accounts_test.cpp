#include "tests/kvm/support.h"
#include "thaw/live.h"

// Who a command is, and who it can become.
namespace thaw::test {
namespace {

Command as(const std::string& user, const std::string& script) {
  return {.argv = {"bash", "-c", script}, .user = user};
}

TEST(Accounts, AnyOfTheImageComesWithItsGroupsAndItsHome) {
  Sandbox sandbox{test_options()};
  output_in(sandbox, as("root", R"(echo 'db:x:700:701::/srv/db:/bin/sh' >>/etc/passwd
                                   printf 'db:x:701:\nteam:x:702:other,db,user\n' >>/etc/group
                                   install -m 640 -g team <(echo shared) /srv/note)"));
  EXPECT_EQ(output_in(sandbox, as("db", "id; echo $USER ~; pwd; touch mine")),
            "uid=700(db) gid=701(db) groups=701(db),702(team)\ndb /srv/db\n/srv/db\n");
  EXPECT_EQ(output_in(sandbox, as("db:root", "id -G")), "0\n");
  auto db = sandbox.with({.user = "db"});
  EXPECT_EQ(db.read_file("../note"), "shared\n");
  EXPECT_EQ(db.file_info("~/mine").uid, 700U);
  EXPECT_THAT(error_of([&] { sandbox.with({.user = "nobody"}).read_file("/srv/note"); }),
              HasSubstr("Permission denied"));
  // The warm interpreter was started before the user had this group.
  EXPECT_EQ(output_in(sandbox, python("import os; print(os.getgroups())")), "[702]\n");
  EXPECT_THAT(error_of([&] { sandbox.run(as("absent", "true")); }), HasSubstr("no user 'absent'"));
}

TEST(Accounts, SudoLastsThroughAPauseAndAForkButIsNotHandedOn) {
  auto options = test_options();
  options.sudo = true;
  const LiveSandboxes live{options.locations};
  const auto id = live.create(options);
  const auto ask = "import os; print(os.popen('sudo -n id -u 2>/dev/null || echo refused').read(), end='')";
  EXPECT_EQ(live.attach(id).eval(ask).out.data, "0\n");
  live.pause(id);
  live.resume(id);
  auto copy = std::move(live.attach(id).fork().at(0));
  live.remove(id);
  EXPECT_EQ(output_in(copy, shell("sudo install -m 4755 /usr/bin/id /opt/id; /opt/id -u")), "0\n");
  copy.save("with-sudo");

  options.sudo = false;
  options.from = "with-sudo";
  Sandbox plain{options};
  EXPECT_EQ(output_in(plain, {.argv = {"/opt/id", "-u"}}), "1000\n");
  EXPECT_EQ(plain.eval(ask).out.data, "refused\n");  // In the interpreter that once could.
  live.remove("with-sudo");
}

TEST(Accounts, AUserNamespaceLeadsOutOfNoLimit) {
  Sandbox sandbox{test_options()};
  const auto* script = R"(exec 2>/dev/null
    id -u; sudo -n true || echo no sudo; touch /usr/x || echo no files
    mount -t cgroup2 none /mnt && echo mounted
    echo max >/mnt/pids.max || echo no more; mkdir /mnt/other || echo no cgroup
    echo $$ >/sys/fs/cgroup/cgroup.procs || echo no way out)";
  EXPECT_EQ(output_in(sandbox, {.argv = {"unshare", "--map-root-user", "--mount", "--cgroup", "bash", "-c", script}}),
            "0\nno sudo\nno files\nmounted\nno more\nno cgroup\nno way out\n");
  // Nor does the init follow a path into it.
  EXPECT_THAT(error_of([&] { sandbox.read_file("/proc/1/root/etc/hosts"); }), HasSubstr("symbolic links"));
}

}  // namespace
}  // namespace thaw::test
