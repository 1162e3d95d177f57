#include "guest/init/names.h"

#include <random>

#include "base/text.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

using namespace std::string_literals;
using init::Question;

std::string query(const std::string& name, char type = 1) {
  return "id\1\0\0\1\0\0\0\0\0\0"s + name + "\0\0"s + type + "\0\1"s;
}

TEST(NameServer, AnswersWithTheQuestionAndOneAddress) {
  const auto question = Question::parse(query("\2Db\3org") + "an option").value();
  EXPECT_EQ(question.host(), "db.org");
  EXPECT_EQ(question.answer(Question::Verdict::kKnown, net::Address::parse("198.19.1.2")),
            "id\x81\x80\0\1\0\1\0\0\0\0\2Db\3org\0\0\1\0\1\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4\xc6\x13\1\2"s);
  EXPECT_EQ(question.answer(Question::Verdict::kUnknown), "id\x81\x83\0\1\0\0\0\0\0\0\2Db\3org\0\0\1\0\1"s);
}

TEST(NameServer, PassesOnOnlyWhatIsAHostsName) {
  for (const auto& asked : {query("\1a", 28), query("\3a.b"), query("\4a\r\nb"), query("\3a b"), query("")}) {
    EXPECT_EQ(Question::parse(asked).value().host(), "");
  }
  EXPECT_FALSE(Question::parse(query("\xc0\x0c")));
  const auto whole = query("\2db\3org");
  for (std::size_t size = 0; size < whole.size(); ++size) EXPECT_FALSE(Question::parse(whole.substr(0, size))) << size;
  std::mt19937 random{1};
  for (int round = 0; round < 2000; ++round) {
    auto bytes = whole;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    const auto host = Question::parse(bytes).value_or(Question{}).host();
    EXPECT_EQ(printable(host), host);
  }
}

TEST(NameServer, AStandInLeadsBackToItsNameUntilItIsTakenBack) {
  init::StandIns stand_ins;
  const auto first = stand_ins.address_of("first");
  EXPECT_EQ(stand_ins.address_of("first"), first);
  EXPECT_EQ(stand_ins.host_at(first), "first");
  for (const char* other : {"198.19.0.1", "10.0.0.0", "2001:db8::"}) {
    EXPECT_EQ(stand_ins.host_at(net::Address::parse(other).value()), other);
  }
  for (int i = 1; i < 65536; ++i) stand_ins.address_of(concat(i));
  EXPECT_EQ(stand_ins.address_of("last"), first);
  EXPECT_EQ(stand_ins.host_at(stand_ins.address_of("first")), "first");
  EXPECT_EQ(stand_ins.host_at(first), "last");
}

}  // namespace
}  // namespace thaw::test
