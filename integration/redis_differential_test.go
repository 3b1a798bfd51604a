package integration

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

var (
	redisSeed   = flag.Uint64("redis.seed", 1, "seed of the comparison with Redis")
	redisRounds = flag.Int("redis.rounds", 200, "pipelines in the comparison with Redis, for each protocol")
)

// Each group but the last is one slot. Its keys are in different buckets of WATCH, and so do
// not disturb each other.
var redisKeys = [][]string{{"{a}0", "{a}1", "{a}2", "a"}, {"{b}\r\n\x00\xff", "{b}[x]", "b"}, {""}, {"{a}0", "a", "b", "", "c", "d"}}

// Only Redis Cluster answers these as we do. They change nothing.
var clusterForms = []string{"SELECT 1", "SELECT x", "CLUSTER KEYSLOT K", "CLUSTER KEYSLOT", "READONLY", "COPY {a}0 {a}1 DB 1", "COPY {a}0 {a}1 DB 16"}

// In a form, K is a key, V a value, T a text, N a number, F a float, I a position,
// B a bit's position, S and M are times to live, and AS and AM times, in seconds and milliseconds. A word that ends in ?
// is any number of options.
var redisForms = strings.Split("GET K,GET K,MGET K K K,STRLEN K,EXISTS K K,TYPE K,GETRANGE K I I,"+
	"SET K V,SET K V set?,SET K V set?,SETNX K V,SETEX K S V,PSETEX K M V,GETSET K V,GETDEL K,GETEX K getex?,"+
	"MSET K V K V,MSETNX K V,MSETNX K V K V,DEL K K,UNLINK K,INCR K,DECR K,INCRBY K N,DECRBY K N,APPEND K V,SETRANGE K I V,"+
	"EXPIRE K S when?,PEXPIRE K M when?,EXPIREAT K AS when?,PEXPIREAT K AM when?,PERSIST K,"+
	"SUBSTR K I I,INCRBYFLOAT K F,INCRBYFLOAT K F,SET K F,SET K T,SET K T,LCS K K,LCS K K lcs?,LCS K K IDX lcs?,"+
	"RENAME K K,RENAMENX K K,COPY K K copy?,SETBIT K B 0,SETBIT K B 1,GETBIT K B,BITCOUNT K,BITCOUNT K I I,BITCOUNT K B B unit?,"+
	"TTL K,PTTL K,EXPIRETIME K,PEXPIRETIME K,PING,ECHO V,SELECT 0", ",")

var redisOptions = map[string][]string{
	"set?":   {"NX", "XX", "GET", "KEEPTTL", "EX S", "PX M", "EXAT AS", "PXAT AM"},
	"getex?": {"PERSIST", "EX S", "PX M", "EXAT AS", "PXAT AM"},
	"lcs?":   {"LEN", "IDX", "WITHMATCHLEN", "MINMATCHLEN I"},
	"copy?":  {"REPLACE", "REPLACE", "DB 0", "DB -1"},
	"unit?":  {"BIT", "BIT", "BYTE"},
	"when?":  {"NX", "XX", "GT", "LT"},
}

// No junk is a short time to live, which would make the replies depend on timing.
var redisJunk = []string{"", "0", "-1", "-0", "+7", "007", " 7", "1.5", "x", "nx", "xx", "gt", "persist", "keepttl", "ex", "{b}[x]",
	"9223372036854775000", "9223372036854775808", "-9223372036854775808"}

// A script makes random commands.
type script struct {
	*rand.Rand
	keys []string
}

func (s *script) pick(from ...string) string { return from[s.IntN(len(from))] }

func (s *script) expand(form string) (args []string) {
	for word := range strings.FieldsSeq(form) {
		if options := redisOptions[word]; options != nil {
			for range s.IntN(3) {
				args = append(args, s.expand(s.pick(options...))...)
			}
			continue
		}
		// Times to live are far apart, so that the clock does not decide GT and LT.
		life := 1000 * (1000 + s.Int64N(1_000_000))
		switch word {
		case "K":
			word = s.pick(s.keys...)
		case "V":
			word = s.pick("", "1", "-5", "42", "hello", "a\r\nb\x00", "9223372036854775806", "-9223372036854775807", "01")
		case "N":
			word = s.pick("0", "1", "-3", "9223372036854775807", "-9223372036854775808")
		case "I":
			word = strconv.Itoa(s.IntN(16) - 6)
		case "B":
			word = strconv.Itoa(s.IntN(120) - 30)
		case "F":
			word = s.float()
		case "T":
			word = strconv.FormatUint(s.Uint64()>>s.IntN(64), 3)
		case "S":
			word = fmt.Sprint(life)
		case "M":
			word = fmt.Sprint(1000 * life)
		case "AS":
			word = s.pick("1", "4000000000", "4000000001", "4000000002")
		case "AM":
			word = s.pick("1", "4000000000000", "4000000001499", "4000000001500")
		default:
			word = s.pick(word, word, strings.ToLower(word))
		}
		args = append(args, word)
	}
	return args
}

// float keeps to sums that are exact unless Redis's long double is that of x86.
func (s *script) float() string {
	if runtime.GOARCH != "amd64" {
		return s.pick("0.5", "-2.25", "1e3", "inf")
	}
	random := strconv.FormatFloat(s.NormFloat64()*math.Pow(10, float64(s.IntN(44)-20)), "efx"[s.IntN(3)], s.IntN(25), 64)
	return s.pick(random, random, random, s.pick("0.1", ".5", "5.", "-0", "1E2", "0x1f", "1e", "1_0", "inf", "nan", "1.1e4932", "1e4933", "1e-4940", "1e-4960"))
}

// command spoils one in every wrong, unless that is zero.
func (s *script) command(wrong int) []string {
	args := s.expand(s.pick(redisForms...))
	if wrong == 0 || s.IntN(wrong) > 0 || strings.EqualFold(args[0], "SELECT") {
		return args
	}
	switch how := s.IntN(4); {
	case how == 0 || len(args) == 1:
		return append(args, s.pick(redisJunk...))
	case how == 1:
		return args[:len(args)-1]
	}
	args[1+s.IntN(len(args)-1)] = s.pick(redisJunk...)
	return args
}

func (s *script) transaction() (commands [][]string) {
	if s.IntN(2) == 0 {
		commands = append(commands, s.expand(s.pick("WATCH K", "WATCH K K")))
		for range s.IntN(3) {
			commands = append(commands, s.command(0))
		}
		if s.IntN(8) == 0 {
			commands = append(commands, []string{"UNWATCH"})
		}
	}
	commands = append(commands, []string{"MULTI"})
	for range s.IntN(6) {
		commands = append(commands, s.command(6))
	}
	if s.IntN(8) == 0 {
		commands = append(commands, s.expand(s.pick("MULTI", "WATCH K", "UNWATCH", "GET")))
	}
	return append(commands, s.expand(s.pick("EXEC", "EXEC", "EXEC", "EXEC", "EXEC", "EXEC", "DISCARD", "EXEC x")))
}

func (s *script) pattern() string {
	pattern := s.pick("*", "{a}", "{?}", "{[ab]}", "?")
	for range s.IntN(3) {
		pattern += s.pick("*", "?", "0", "[0-1]", "[2-0]", "[^1]", `\[`, `[\[x]`, "[", "]", `\`, "x")
	}
	return strings.ReplaceAll(pattern, "**", "*") // to Redis, two stars do not match the empty key
}

func (s *script) pipeline() (commands [][]string) {
	for range 1 + s.IntN(30) {
		s.keys = redisKeys[[]int{0, 0, 1, 1, 2, 3, 3, 3}[s.IntN(8)]]
		switch n := s.IntN(100); {
		case n < 12:
			commands = append(commands, s.transaction()...)
		case n < 14:
			commands = append(commands, []string{"KEYS", s.pattern()})
		case n < 17:
			commands = append(commands, s.expand(s.pick("EXEC", "DISCARD", "UNWATCH", "WATCH a b", "MGET a b",
				"FLUSHALL", "FLUSHDB ASYNC", "FLUSHALL x", "DBSIZE x", "TIME x", "RANDOMKEY x", "RENAME a b", "LCS a b", "KEYS", "SCAN x", "SCAN 0 COUNT 0", "SCAN 0 COUNT x", "SCAN 0 MATCH",
				"CLIENT GETNAME", "CLIENT SETNAME V", "HELLO 4", "HELLO x", "AUTH x")))
		default:
			commands = append(commands, s.command(4))
		}
	}
	return commands
}

// sameReply allows for the clock only in a large number that reports an expiry.
// Texts of errors must match in the version of Redis that the front follows, and
// their codes in any.
func sameReply(ours, theirs respValue, timed, exactErrors bool) bool {
	a, _ := strconv.ParseInt(ours.text, 10, 64)
	b, _ := strconv.ParseInt(theirs.text, 10, 64)
	switch {
	case ours.kind != theirs.kind:
		return false
	case ours.kind == '-' && !exactErrors:
		return strings.Fields(ours.text)[0] == strings.Fields(theirs.text)[0]
	case ours.kind == ':' && timed && b >= 900_000 && b/10 != 400_000_000 && b/10_000 != 400_000_000:
		slack := harness.Patience.Milliseconds()
		return a > b-slack && a-slack < b
	}
	return ours.text == theirs.text && slices.EqualFunc(ours.items, theirs.items, func(a, b respValue) bool { return sameReply(a, b, timed, exactErrors) })
}

func sortedKeys(v respValue) respValue {
	slices.SortFunc(v.items, func(a, b respValue) int { return strings.Compare(a.text, b.text) })
	return v
}

// startRedis starts a plain server, which takes keys of any slots, or else a cluster of one.
func startRedis(t *testing.T, cluster string) *respConn {
	program, port := redisTool(t, "server"), harness.Ports(t)
	harness.SpawnProgram(t, "Redis", program, nil, "--bind", "127.0.0.1", "--port", fmt.Sprint(port), "--dir", t.TempDir(), "--save", "",
		"--cluster-enabled", cluster, "--cluster-port", fmt.Sprint(port+1), "--proto-max-bulk-len", "8mb").AwaitOutput("Ready to accept")
	c := dialRESP(t, fmt.Sprint("127.0.0.1:", port), nil)
	if cluster == "no" {
		return c
	}
	c.expect("CLUSTER ADDSLOTSRANGE 0 16383 => +OK")
	harness.Eventually(t, func() error {
		if info := c.do("CLUSTER", "INFO").text; !strings.Contains(info, "cluster_state:ok") {
			return fmt.Errorf("Redis says %s", info)
		}
		return nil
	})
	return c
}

func TestRedisRepliesMatchARealServer(t *testing.T) {
	t.Parallel()
	theirs, theirCluster := startRedis(t, "no"), startRedis(t, "yes")
	ours := dialRESP(t, redisCluster(t, []string{"a", "b", "c"}, "--shards", "4").Hosts[0].Spare, nil)
	exactErrors := strings.Contains(theirs.do("INFO", "server").text, "redis_version:7.0.")
	s := &script{Rand: rand.New(rand.NewPCG(*redisSeed, 0))}
	compared, timed := 0, false
	var history []string
	compare := func(args []string, got, want respValue) {
		history = append(history[max(0, len(history)-40):], fmt.Sprintf("%q => %q", args, want))
		if compared++; !sameReply(got, want, timed, exactErrors) {
			t.Fatalf("seed %d: we answered the last of these with %q:\n%s", *redisSeed, got, strings.Join(history, "\n"))
		}
	}
	for _, protocol := range []string{"2", "3"} {
		if a, b := ours.do("HELLO", protocol), theirs.do("HELLO", protocol); a.kind != b.kind {
			t.Fatalf("HELLO gave %v, want the like of %v", a, b)
		}
		for round := range *redisRounds {
			commands := s.pipeline()
			ours.send(commands...)
			theirs.send(commands...)
			queuedTime := false
			for _, args := range commands {
				got, want, name := ours.receive(), theirs.receive(), strings.ToUpper(args[0])
				if name == "KEYS" {
					got, want = sortedKeys(got), sortedKeys(want)
				}
				timed = strings.HasSuffix(name, "TTL") || strings.HasSuffix(name, "EXPIRETIME") || name == "EXEC" && queuedTime
				queuedTime = want.text == "QUEUED" && (queuedTime || timed) || want.kind == '-' && queuedTime
				compare(args, got, want)
			}
			timed = false
			args := s.expand(s.pick(clusterForms...))
			compare(args, ours.do(args...), theirCluster.do(args...))
			if round%10 == 0 {
				options := []string{"MATCH", s.pattern(), "COUNT", s.pick("1", "100"), "TYPE", s.pick("string", "string", "list")}
				// The plain scan also makes Redis drop the expired keys that it would count.
				for _, options := range [][]string{options, nil} {
					compare(append([]string{"SCAN"}, options...), sortedKeys(ours.scanAll(options...)), sortedKeys(theirs.scanAll(options...)))
				}
				compare([]string{"DBSIZE"}, ours.do("DBSIZE"), theirs.do("DBSIZE"))
				// A random key is one that Redis has too, unless it has none.
				if key := ours.do("RANDOMKEY"); key.kind == '$' {
					compare([]string{"EXISTS", key.text}, respValue{kind: ':', text: "1"}, theirs.do("EXISTS", key.text))
				} else {
					compare([]string{"RANDOMKEY"}, key, theirs.do("RANDOMKEY"))
				}
			}
		}
	}
	micros := func(c *respConn) int64 {
		reply := c.do("TIME")
		seconds, _ := strconv.ParseInt(reply.items[0].text, 10, 64)
		fraction, _ := strconv.ParseInt(reply.items[1].text, 10, 64)
		return seconds*1e6 + fraction
	}
	if before, now, after := micros(theirs), micros(ours), micros(theirs); now < before || now > after {
		t.Errorf("TIME gave %d between Redis's %d and %d", now, before, after)
	}
	t.Logf("%d replies match", compared)
}
