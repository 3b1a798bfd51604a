// Package cluster shards state machines by key over a set of hosts.
//
// [Open] opens a host and, on a new cluster, creates the shards of each
// [Space]. [Keys] then takes writes and reads by key on any host, and
// [Cluster.Move], [Cluster.Shards] and [Cluster.Verify] operate the shards.
//
// Which shard owns which keys, and where it is wanted, is recorded in the
// directory, itself a shard. Every host stores the directory's last map, so
// only founding and moving need the directory's quorum.
//
// The host that leads the directory keeps replicas and leaders even over the
// hosts and spread over their zones, fills new hosts and replaces dead ones.
// [Cluster.Plan] shows what it would do, and [Cluster.SetBalance],
// [Cluster.SetReplicas], [Cluster.Drain] and [Cluster.Repair] control it.
package cluster
