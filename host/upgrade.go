package host

// Level returns the cluster's level as stored on this host, which says what the
// hosts may send and store. It only rises, and is 1 until the host is first ready.
// A cluster starts at the highest level that all its founders support.
//
// Other hosts may hear of a rise a moment sooner. So ask before sending or storing
// something new, and accept it from others whatever the level is here.
func (h *Host) Level() uint32 { return h.mesh.Agreed().Level }

// AppVersion returns the version of the application that the cluster has agreed on:
// no member runs, or can ever again run, with a lower [Config.AppVersion]. It rises
// as [Host.Level] does, and is zero at level 1.
func (h *Host) AppVersion() uint32 { return h.mesh.Agreed().App }
