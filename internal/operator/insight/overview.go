// Package insight is what a host tells the console and the command line
// about latency: an overview of the cluster, its history, and the waterfall of one trace.
// Durations are in nanoseconds in JSON.
package insight

import "time"

// The routes that serve an [Overview], a [History], the causes of slow requests and, with a
// trace's ID added, a [Waterfall].
const (
	OverviewPath = "/console/overview"
	HistoryPath  = "/console/history"
	WhyPath      = "/console/why"
	TracePath    = "/console/trace/"
)

// WhySince is how far back slow requests are explained, unless the caller says.
const WhySince = "5m"

// An Overview is the cluster as one host has just gathered it.
type Overview struct {
	Cluster string    `json:"cluster"`
	From    string    `json:"from"`
	Time    time.Time `json:"time"`
	Level   uint32    `json:"level"`
	Hosts   []Host    `json:"hosts"`
	// Shards are in the order of their keys.
	Shards  []Shard  `json:"shards"`
	Changes []Change `json:"changes"`
	// Slow are the slowest traced requests of the last minutes, slowest first.
	Slow []Request `json:"slow"`
}

// A Host is a member of the cluster, with its own account of its last few seconds.
type Host struct {
	Name    string `json:"name"`
	Address string `json:"address"`
	Zone    string `json:"zone,omitempty"`
	// Version is empty for the first release.
	Version  string `json:"version"`
	MaxLevel uint32 `json:"max_level"`
	Draining bool   `json:"draining"`
	LowDisk  bool   `json:"low_disk"`
	// The counts are by the shards' own accounts, and leave the directory out.
	Replicas int64 `json:"replicas"`
	Leading  int64 `json:"leading"`
	Asleep   int64 `json:"asleep"`
	// Answered is false if what follows could not be had.
	Answered bool    `json:"answered"`
	Rate     float64 `json:"rate"`
	// Latency is by operation and by stage, and for "log.sync".
	Latency map[string]Quantiles `json:"latency"`
	// Peers is by name.
	Peers map[string]Peer `json:"peers"`
}

// Quantiles are estimated from a histogram.
type Quantiles struct {
	P50 time.Duration `json:"p50"`
	P99 time.Duration `json:"p99"`
}

// A Peer is one host as another sees it.
type Peer struct {
	Live       bool          `json:"live"`
	RoundTrip  time.Duration `json:"round_trip"`
	FramesLost int64         `json:"frames_lost"`
}

// A Shard has no latency unless it has a quorum, and has served a request in the last minute.
type Shard struct {
	ID       uint64 `json:"id"`
	Name     string `json:"name,omitempty"`
	Leader   string `json:"leader,omitempty"`
	NoQuorum bool   `json:"no_quorum,omitempty"`
	// Voters are those of both sides of a change. Down are the members that do not answer,
	// or whose replicas have stopped or are stuck.
	Voters   []string      `json:"voters,omitempty"`
	Learners []string      `json:"learners,omitempty"`
	Down     []string      `json:"down,omitempty"`
	Rate     float64       `json:"rate,omitempty"`
	Latency  time.Duration `json:"latency,omitempty"`
	Queue    time.Duration `json:"queue,omitempty"`
	Sync     time.Duration `json:"sync,omitempty"`
	Quorum   time.Duration `json:"quorum,omitempty"`
	Apply    time.Duration `json:"apply,omitempty"`
}

// A Change is a reconfiguration under way.
type Change struct {
	Shard  uint64  `json:"shard"`
	Phase  string  `json:"phase"`
	Hold   bool    `json:"hold"`
	Leader string  `json:"leader"`
	Old    []Voter `json:"old"`
	New    []Voter `json:"new"`
}

// A Voter is a member of one side of a [Change].
type Voter struct {
	Host        string `json:"host"`
	Reachable   bool   `json:"reachable"`
	Lag         uint64 `json:"lag"`
	Copying     bool   `json:"copying"`
	CopiedBytes int64  `json:"copied_bytes"`
}

// A Request is the top of a trace on one host.
type Request struct {
	Trace    string        `json:"trace"`
	Name     string        `json:"name"`
	Host     string        `json:"host"`
	Shard    uint64        `json:"shard"`
	Start    time.Time     `json:"start"`
	Duration time.Duration `json:"duration"`
	Error    string        `json:"error,omitempty"`
}
