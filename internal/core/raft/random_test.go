package raft

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/shard"
)

var randomScripts = flag.Int("scripts", 100, "how many random scripts to run")

// TestRandomScripts holds random stories to the invariants, and requires the
// shard to recover from each once its faults end.
func TestRandomScripts(t *testing.T) {
	for seed := range uint64(*randomScripts) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			c := newCluster(nil)
			c.fatalf = func(format string, args ...any) { t.Fatalf("%s\n%s", &c.transcript, fmt.Sprintf(format, args...)) }
			c.run("start ABC")
			c.random = rand.New(rand.NewPCG(seed, 0))
			for range 150 {
				c.run(c.randomCommand())
			}
			c.requireRecovery()
		})
	}
}

func (c *cluster) leader() (leader *testHost) {
	for _, h := range c.hosts {
		if h.role() == "leader" && (leader == nil || h.node.Status().Term > leader.node.Status().Term) {
			leader = h
		}
	}
	return leader
}

func (c *cluster) randomCommand() string {
	r := c.random
	var shuffled string
	for _, i := range r.Perm(len(hostNames)) {
		shuffled += hostNames[i : i+1]
	}
	split := 1 + r.IntN(4)
	some, other, h := shuffled[:split], shuffled[split:split+1], c.hosts[r.IntN(len(c.hosts))]
	choices := []string{
		"tick 1", "tick 3", "tick 12", "heal", "heal", "pass", "pass", "release *>*", "release " + some + ">*", "resume *",
		"isolate " + other, "cut " + some + ">" + other, "hold " + some + ">" + other, "hold " + other + ">*",
		fmt.Sprintf("drop *>%s carrying=%d", some, c.highest+1+r.Uint64N(3)),
		"stall " + other, "crash " + other, "restart " + other, "restart " + some,
	}
	if h.node != nil {
		choices = append(choices, "compact "+h.String(), "rouse "+h.String(), "campaign "+h.String())
	}
	if len(h.unsynced) > 0 {
		choices = append(choices, "sync "+h.String())
	}
	if h.role() != "leader" {
		h = c.leader()
	}
	if h != nil {
		for _, format := range []string{
			"propose %v x", "propose %v y", "read %v r", "finish %v", "cancel %v", "compact %v", "transfer %v " + other,
			"change %v " + some, "change %v " + some + " hold", "change %v " + some + " learners=" + other,
		} {
			choices = append(choices, fmt.Sprintf(format, h))
		}
	}
	return choices[r.IntN(len(choices))]
}

func (c *cluster) requireRecovery() {
	for _, line := range []string{"heal", "pass", "resume *", "release *>*"} {
		c.run(line)
	}
	for _, h := range c.hosts {
		if h.down {
			c.run("restart " + h.String())
		}
	}
	for _, request := range []string{"finish %v", "propose %v end"} {
		c.run("tick 80")
		if c.leader() == nil {
			c.fatalf("no leader after healing")
		}
		c.run(fmt.Sprintf(request, c.leader()))
	}
	c.run("tick 20")
	config := c.leader().node.log.Config()
	if config.Phase != shard.Stable {
		c.fatalf("the change never ends: %s", describeConfig(config))
	}
	for _, h := range c.hosts {
		if slices.ContainsFunc(config.Members, func(m Member) bool { return m.Host == h.id }) {
			c.expect([]string{h.String(), "value=end", "asleep=true"})
		}
	}
}
