package raft

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"github.com/rafthost/raft-host/shard"
)

// TestScripts runs the stories in testdata. Each "do" block is a list of
// commands, followed by its transcript, which -rewrite renews. A failed
// expectation or invariant fails the test with or without that flag.
//
// HOSTS is a run of letters, or * for all. After each command, every write is
// synced and every message delivered, unless an earlier command says otherwise.
//
//	start HOSTS [term=N] [base=N]    found a shard, and elect the first host
//	tick N                           pass N heartbeat intervals
//	expect HOSTS FACT=VALUE…         see facts; FACT!=VALUE works too
//	until N HOSTS FACT=VALUE…        tick until it is so, at most N times
//	always N HOSTS FACT=VALUE…       tick N times, and it is so after each
//
//	propose HOST VALUE [times=N]     a request; end it with "=> ERROR" to expect a refusal
//	read HOST NAME                   its result becomes the fact NAME
//	change HOST VOTERS [learners=HOSTS] [hold] [if=INDEX]
//	finish HOST, cancel HOST, transfer HOST TO [pinned], abdicate HOST
//	campaign HOSTS, rouse HOSTS, leave HOSTS, compact HOSTS
//
//	crash HOSTS, restart HOSTS       a crash loses what was not synced
//	stall HOSTS, resume HOSTS        stop and start the disk
//	sync HOSTS                       finish one write of a stalled disk
//
//	cut FROM>TO, part HOSTS HOSTS, isolate HOSTS   one way, both ways, from all others
//	drop FROM>TO [KIND…] [carrying=INDEX]          the hosts still hear each other
//	hold FROM>TO [KIND…] [carrying=INDEX]
//	pass                             hold no more, but keep what is held
//	release FROM>TO                  deliver what is held, even across a cut
//	heal                             end all cuts and drops
//	trace on|off, recount            show messages; zero the counts of those sent
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		c, expectations := newCluster(nil), 0
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			c.transcript.Reset()
			c.fatalf = func(format string, args ...any) {
				t.Fatalf("%s: %s\n%s", d.Pos, fmt.Sprintf(format, args...), &c.transcript)
			}
			for line := range strings.Lines(d.Input) {
				cmd := c.run(line)
				if slices.Contains([]string{"expect", "until", "always"}, cmd.verb) {
					expectations++
				}
			}
			return c.transcript.String()
		})
		if expectations == 0 {
			t.Fatal("the script expects nothing")
		}
	})
}

var refusals = map[string]error{
	"": nil, "ErrNotLeader": ErrNotLeader, "ErrNotYet": ErrNotYet,
	"ErrNoVoters": shard.ErrNoVoters, "ErrInvalidChange": shard.ErrInvalidChange,
	"ErrChangeUnderWay": shard.ErrChangeUnderWay, "ErrMembershipChanged": shard.ErrMembershipChanged,
	"ErrWrongPhase": shard.ErrWrongPhase,
}

type command struct {
	verb string
	args []string
}

func (cmd command) option(key string) string {
	for _, arg := range cmd.args {
		if value, ok := strings.CutPrefix(arg, key+"="); ok {
			return value
		}
	}
	return ""
}

func (c *cluster) number(s string) uint64 {
	n, err := strconv.ParseUint(s, 10, 64)
	if s != "" && err != nil {
		c.fatalf("%v", err)
	}
	return n
}

func spell(hosts string) string { return strings.NewReplacer("*", hostNames, "-", "").Replace(hosts) }

func (c *cluster) named(names string) (hosts []*testHost) {
	for _, name := range spell(names) {
		hosts = append(hosts, c.hosts[strings.IndexRune(hostNames, name)])
	}
	return hosts
}

func (c *cluster) ids(names string) (ids []shard.HostID) {
	for _, h := range c.named(names) {
		ids = append(ids, h.id)
	}
	return ids
}

// run does one line of a script. In a random run any request may be refused.
func (c *cluster) run(line string) command {
	line, refusal, _ := strings.Cut(strings.TrimSpace(line), " => ")
	words := strings.Fields(line)
	cmd := command{words[0], words[1:]}
	if cmd.verb != "expect" {
		c.say("%s", line)
	}
	err := c.do(cmd)
	if want, known := refusals[refusal]; !known || c.random == nil && !errors.Is(err, want) {
		c.fatalf("%s: got error %v, want %q", line, err, refusal)
	}
	if err != nil {
		text := err.Error()
		for _, h := range c.hosts {
			text = strings.ReplaceAll(text, h.id.String(), h.String())
		}
		c.say("  refused: %s", text)
	}
	c.settle()
	return cmd
}

func (c *cluster) do(cmd command) error {
	switch args := cmd.args; cmd.verb {
	case "start":
		c.start(args[0], Position{max(Origin.Index, c.number(cmd.option("base"))), max(Origin.Term, c.number(cmd.option("term")))})
	case "tick":
		for range c.number(args[0]) {
			c.tick()
		}
	case "expect":
		c.expect(args)
	case "until":
		ticks := uint64(0)
		for ; ticks < c.number(args[0]) && c.unmet(args[1:]) != ""; ticks++ {
			c.tick()
		}
		c.expect(args[1:])
		c.say("  ticks: %d", ticks)
	case "always":
		for range c.number(args[0]) {
			c.tick()
			c.expect(args[1:])
		}
	case "trace":
		c.tracing = args[0] == "on"
	case "recount":
		for _, h := range c.hosts {
			clear(h.sent)
		}
	case "cut", "part", "isolate", "drop", "hold", "pass", "release", "heal":
		c.doNetwork(cmd)
	case "propose", "read", "change", "finish", "cancel", "transfer", "abdicate":
		return c.named(args[0])[0].request(cmd)
	default:
		for _, h := range c.named(args[0]) {
			h.do(cmd.verb)
		}
	}
	return nil
}

// start leaves out of the transcript the election with which every story begins.
func (c *cluster) start(voters string, base Position) {
	first, err := FirstConfig(c.ids(voters))
	if err != nil {
		c.fatalf("%v", err)
	}
	for _, m := range first.Members {
		h := c.hosts[m.Host-1]
		h.replica, h.stored = m.Replica, Stored{State: HardState{Term: base.Term}, Snapshot: SnapshotMeta{base, first}}
		h.boot()
	}
	before, leader := c.transcript.String(), c.named(voters)[0]
	leader.node.startPreVote()
	c.settle()
	c.tick()
	c.expect([]string{voters, "leader=" + leader.String(), fmt.Sprint("commit=", base.Index+1)})
	c.transcript.Reset()
	c.say("%s  %v leads term %d, and has committed %d", before, leader, leader.node.Status().Term, leader.node.log.Commit())
}

func (c *cluster) expect(args []string) {
	if problem := c.unmet(args); problem != "" {
		c.fatalf("%s", problem)
	}
}

func (c *cluster) unmet(args []string) string {
	for _, h := range c.named(args[0]) {
		facts := h.facts()
		for _, arg := range args[1:] {
			key, want, _ := strings.Cut(arg, "=")
			key, negated := strings.CutSuffix(key, "!")
			if got, known := facts[key]; !known || (got == want) == negated {
				return fmt.Sprintf("expected %v %s, but it is %q (role %s)", h, arg, got, h.role())
			}
		}
	}
	return ""
}

func (c *cluster) doNetwork(cmd command) {
	cut := func(from, to string) {
		for _, f := range c.ids(from) {
			for _, t := range c.ids(to) {
				c.cut[link{f, t}] = true
			}
		}
	}
	var r rule
	if len(cmd.args) > 0 {
		from, to, _ := strings.Cut(cmd.args[0], ">")
		r = rule{hold: cmd.verb == "hold", from: spell(from), to: spell(to), carrying: c.number(cmd.option("carrying"))}
	}
	switch cmd.verb {
	case "cut":
		cut(r.from, r.to)
	case "part":
		cut(cmd.args[0], cmd.args[1])
		cut(cmd.args[1], cmd.args[0])
	case "isolate":
		others := strings.Join(strings.FieldsFunc(hostNames, func(h rune) bool { return strings.ContainsRune(r.from, h) }), "")
		c.doNetwork(command{"part", []string{r.from, others}})
	case "drop", "hold":
		for _, arg := range cmd.args[1:] {
			if slices.Contains(kindNames, arg) {
				r.kinds = append(r.kinds, arg)
			} else if !strings.HasPrefix(arg, "carrying=") {
				c.fatalf("unknown kind of message %q", arg)
			}
		}
		c.rules = append(c.rules, r)
	case "pass":
		c.rules = slices.DeleteFunc(c.rules, func(r rule) bool { return r.hold })
	case "heal":
		clear(c.cut)
		c.rules = slices.DeleteFunc(c.rules, func(r rule) bool { return !r.hold })
	case "release":
		held := c.held
		c.held = slices.DeleteFunc(slices.Clone(held), r.matches)
		if len(held) == len(c.held) && c.random == nil {
			c.fatalf("no such message is held")
		}
		for _, m := range held {
			if r.matches(m) {
				c.deliver(m)
			}
		}
	}
}

func (h *testHost) do(verb string) {
	switch verb {
	case "crash":
		h.crash()
	case "restart":
		h.crash()
		h.restart()
	case "stall", "resume":
		h.stalled = verb == "stall"
	case "sync":
		h.sync(1)
	case "compact":
		h.compact()
	case "campaign":
		h.node.startPreVote()
	case "rouse":
		h.node.CheckLeader()
	case "leave":
		h.leaving = true
	default:
		h.c.fatalf("unknown command %q", verb)
	}
}

func (h *testHost) request(cmd command) (err error) {
	c, n := h.c, h.node
	switch cmd.verb {
	case "propose":
		for range max(1, c.number(cmd.option("times"))) {
			_, err = n.Propose(EntryCommands, []byte(cmd.args[1]))
		}
	case "read":
		r := &testRead{name: cmd.args[1], result: "waiting", term: n.Status().Term, mustSee: c.highest}
		if r.ticket, err = n.Read(); err == nil {
			h.reads = append(h.reads, r)
		}
	case "change":
		_, err = n.BeginChange(shard.Change{
			Voters: c.ids(cmd.args[1]), Learners: c.ids(cmd.option("learners")),
			Hold: slices.Contains(cmd.args, "hold"), IfIndex: c.number(cmd.option("if")),
		})
	case "finish":
		_, err = n.FinishChange()
	case "cancel":
		_, err = n.CancelChange()
	case "transfer":
		err = n.Transfer(c.ids(cmd.args[1])[0], slices.Contains(cmd.args, "pinned"))
	case "abdicate":
		if !n.HandOver(0) {
			err = ErrNotYet
		}
	}
	return err
}
