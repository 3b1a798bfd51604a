package raft

// HasSuccessor reports whether the node leads, and could hand over.
func (n *Node) HasSuccessor() bool { return n.lead != nil && n.successor() != nil }
