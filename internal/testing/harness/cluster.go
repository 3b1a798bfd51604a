package harness

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/transport/identity"
)

// A Cluster is a set of "raft-host serve" processes. Change it from the test's
// goroutine only.
type Cluster struct {
	// Hosts are in order of creation.
	Hosts []*Host
	// Env is added to the environment of hosts and commands.
	Env []string

	t        testing.TB
	dir      string
	basePort int
	flags    []string
}

// A Host is one host's directory and addresses, and its latest process.
type Host struct {
	*Process
	Name, Dir string
	// API and Peer are its addresses. Spare is reserved for another listener.
	API, Peer, Spare string
	// Args is the command line of its next start.
	Args []string
	// Program is the binary of its next start, such as [Release]. Empty is this build.
	Program string

	cluster *Cluster
	// enter, unless nil, runs a function in the host's network namespace.
	enter func(func() error) error
}

var onlyTransport = flag.String("transport", "", "run every host over this transport, whichever its test asks for")

// Transport returns the one that a test asks for, unless a flag overrides it.
func Transport(asked string) string { return cmp.Or(*onlyTransport, asked) }

// New returns a cluster with no hosts. Each will get the flags.
func New(t testing.TB, transport string, flags ...string) *Cluster {
	t.Helper()
	c := &Cluster{t: t, dir: t.TempDir(), basePort: Ports(t)}
	key := filepath.Join(c.dir, "cluster.key")
	if err := identity.CreateKeyFile(key); err != nil {
		t.Fatal(err)
	}
	c.flags = append([]string{"--transport", Transport(transport), "--log-json"}, flags...)
	if !slices.Contains(flags, "--peer-ca") {
		c.flags = append(c.flags, "--key-file", key)
	}
	return c
}

// Add makes a host without starting it. A name that is taken gets a new
// directory and new addresses.
func (c *Cluster) Add(name string, flags ...string) *Host {
	n := len(c.Hosts)
	addr := func(offset int) string { return fmt.Sprint("127.0.0.1:", c.basePort+offset+n) }
	h := &Host{Name: name, Dir: filepath.Join(c.dir, fmt.Sprint("host", n)), API: addr(0), Spare: addr(100), Peer: addr(200), cluster: c}
	h.Args = slices.Concat([]string{"serve", "--name", name, "--dir", h.Dir, "--listen", h.Peer, "--api", h.API}, c.flags, flags)
	c.Hosts = append(c.Hosts, h)
	return h
}

// Found starts the founders, adding those that are new, and waits until they
// are ready.
func (c *Cluster) Found(names ...string) {
	c.t.Helper()
	var founders []*Host
	var list []string
	for _, name := range names {
		h := c.Host(name)
		if h == nil {
			h = c.Add(name)
		}
		founders, list = append(founders, h), append(list, name+"="+h.Peer)
	}
	for _, h := range founders {
		h.Args = append(h.Args, "--bootstrap", strings.Join(list, ","))
	}
	c.Start(founders...)
}

// Join adds hosts through the running ones, and waits until they are ready.
func (c *Cluster) Join(names ...string) {
	c.t.Helper()
	var peers []string
	for _, h := range c.Hosts {
		if h.Process != nil && h.Running() {
			peers = append(peers, h.Peer)
		}
	}
	var hosts []*Host
	for _, name := range names {
		hosts = append(hosts, c.Add(name, "--join", strings.Join(peers, ",")))
	}
	c.Start(hosts...)
}

// Start starts hosts, or starts them again, and waits until they are ready.
func (c *Cluster) Start(hosts ...*Host) {
	c.t.Helper()
	for _, h := range hosts {
		h.Spawn()
	}
	for _, h := range hosts {
		h.AwaitOutput(`"msg":"ready"`)
	}
}

// Spawn starts the host's process, and does not wait.
func (h *Host) Spawn() {
	h.cluster.t.Helper()
	spawn := func() error {
		h.Process = SpawnProgram(h.cluster.t, "host "+h.Name, cmp.Or(h.Program, binary), h.cluster.Env, h.Args...)
		return nil
	}
	if h.enter == nil {
		_ = spawn()
	} else if err := h.enter(spawn); err != nil {
		h.cluster.t.Fatal(err)
	}
}

// SetFlag gives a flag a value from the host's next start on.
func (h *Host) SetFlag(flag, value string) {
	if i := slices.Index(h.Args, flag); i >= 0 {
		h.Args[i+1] = value
	} else {
		h.Args = append(h.Args, flag, value)
	}
}

// Host returns the latest host with a name, or nil.
func (c *Cluster) Host(name string) *Host {
	for _, h := range slices.Backward(c.Hosts) {
		if h.Name == name {
			return h
		}
	}
	return nil
}

// Endpoints returns every host's API address, running or not.
func (c *Cluster) Endpoints() []string {
	var endpoints []string
	for _, h := range c.Hosts {
		endpoints = append(endpoints, h.API)
	}
	return endpoints
}

// Client returns a client of all the hosts, which the test's end closes.
func (c *Cluster) Client() *client.Client {
	c.t.Helper()
	kv, err := client.New(client.Config{Endpoints: c.Endpoints(), Timeout: Patience})
	if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(func() { _ = kv.Close() })
	return kv
}

// CommandEnv is the environment that points a command at the cluster.
func (c *Cluster) CommandEnv() []string {
	return append([]string{"RAFT_HOST_ENDPOINTS=" + strings.Join(c.Endpoints(), ","), "RAFT_HOST_TIMEOUT=" + (Patience * 2 / 3).String()}, c.Env...)
}

// Run runs a command against the cluster.
func (c *Cluster) Run(args ...string) Result { return Run(c.t, c.CommandEnv(), "", args...) }

// Must runs a command that must succeed, and returns its standard output.
func (c *Cluster) Must(args ...string) string {
	c.t.Helper()
	r := c.Run(args...)
	if r.Status != 0 {
		c.t.Fatalf("raft-host %s: %v", strings.Join(args, " "), r)
	}
	return r.Stdout
}

// A Shard is an item of "raft-host shard list --json".
type Shard struct {
	ID                                 uint64
	Slots                              [2]int
	Leader, Phase                      string
	Term                               uint64
	Voters, Outgoing, Learners, Target []string
	Quorum                             bool
	ConfigIndex                        uint64 `json:"config_index"`
	Replicas                           []struct {
		Host               string
		Reachable, Copying bool
		CopiedBytes        uint64 `json:"copied_bytes"`
	}
}

// Shards runs "raft-host shard list", with any more arguments.
func (c *Cluster) Shards(args ...string) []Shard {
	c.t.Helper()
	var list struct{ Shards []Shard }
	if err := json.Unmarshal([]byte(c.Must(append([]string{"shard", "list", "--json"}, args...)...)), &list); err != nil {
		c.t.Fatal(err)
	}
	return list.Shards
}
